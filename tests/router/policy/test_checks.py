from tests.router.configs import config
from warmlane.v1.inference_pb2 import Model
from warmlane_common.config.load import validate
from warmlane_common.config.schema import Config
from warmlane_router.policy.checks import mismatches


def test_an_engine_of_another_name_is_a_problem_only_while_a_model_has_none():
    (problem,) = mismatches(config(models=["default"]), {"chat": Model()})
    assert 'no engine serves "default", and one serves "chat"' in problem
    assert not list(mismatches(config(), {"chat": Model(), "retired": Model()}))
    assert not list(mismatches(config(), {}))


def test_a_limit_that_an_engine_does_not_enforce_is_named_with_its_flag():
    limited = validate(Config, {"models": {"chat": {"source": "a/b", "max_input_length": 10}}})
    (problem,) = mismatches(limited, {"chat": Model(max_input_length=8191, max_total_tokens=8192)})
    assert "is 10, but an engine has 8,191" in problem and "--max-input-length" in problem
    assert not list(mismatches(limited, {"chat": Model(max_input_length=10)}))


def test_an_alias_must_not_mix_kinds():
    mixed = config(models="ab", aliases={"x": {"a": 1, "b": 0}})
    (problem,) = mismatches(mixed, {"a": Model(), "b": Model(embedding_dimensions=384)})
    assert problem.startswith("aliases.x mixes")
    assert not list(mismatches(mixed, {"a": Model(), "b": Model()}))
