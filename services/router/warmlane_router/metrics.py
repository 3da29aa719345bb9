"""What the router measures, of its tenants and its engines."""

from warmlane_router.live_config import LiveConfig
from warmlane_router.pool import Pool
from warmlane_router.quotas import Quotas
from warmlane_router.warmer import Warmer


def observe(live: LiveConfig, pool: Pool, quotas: Quotas, warmer: Warmer | None) -> None:
    """Registers the instruments that read the router's state at each collection."""
