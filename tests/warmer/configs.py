import tomllib

from warmlane_common.config.load import validate
from warmlane_common.config.schema import Config


def config_of(text="", **caches):
    """The models "chat" and "code", a tenant for each keyword, and `text`."""
    tables = [f'[models.{name}]\nsource = "org/repo"' for name in ("chat", "code")]
    tables += [f'[tenants.{t}]\napi_keys = []\ncache = "{cache}"' for t, cache in caches.items()]
    return validate(Config, tomllib.loads("\n".join([*tables, text])))
