"""Finds the faults of a config that show only when it is compared with the running engines."""

from collections.abc import Iterator, Mapping

from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import Config


def mismatches(config: Config, served: Mapping[str, api.Model]) -> Iterator[str]:
    if (missing := config.models.keys() - served) and (strangers := served.keys() - config.models):
        yield (
            f'no engine serves "{min(missing)}", and one serves "{min(strangers)}", which is not '
            "in the config. Start it with --name, or rename the model."
        )
    for name in sorted(config.models.keys() & served):
        for key in "max_input_length", "max_total_tokens":
            wanted, actual = getattr(config.models[name], key), getattr(served[name], key)
            if wanted and actual > wanted:
                yield (
                    f"models.{name}.{key} is {wanted:,}, but an engine has {actual:,}. "
                    f"Unless `up` is replacing it, start it with --{key.replace('_', '-')}."
                )
    for name, alias in config.aliases.items():
        models = [served[target] for target in alias.targets if target in served]
        if len({(model.reranks, model.embedding_dimensions) for model in models}) > 1:
            yield (
                f"aliases.{name} mixes models that generate, embed and rerank, or whose vectors "
                "differ in length. Keep one kind."
            )
