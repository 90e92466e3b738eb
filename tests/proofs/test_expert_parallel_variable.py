"""VLLM_ENABLE_EXPERT_PARALLEL sets the default of --enable-expert-parallel."""

import argparse
import dataclasses
import inspect
import pickle

import pytest

from tests.proofs.model_configs import write_config

pytestmark = pytest.mark.vllm

VARIABLE = "VLLM_ENABLE_EXPERT_PARALLEL"
DISABLE = "--disable-expert-parallel"


@pytest.fixture(autouse=True)
def variable_on(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")


@pytest.fixture(autouse=True)
def inspect_models_here(monkeypatch):
    """vLLM would start another interpreter for each architecture, and import itself again."""
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda fn: fn())


@pytest.fixture
def model(tmp_path) -> str:
    return write_config(tmp_path, experts=4)


@pytest.fixture(params=["EngineArgs", "AsyncEngineArgs"])
def args_class(request):
    import vllm

    return getattr(vllm, request.param)


def served_with(model: str, *arguments: str) -> bool:
    """What `vllm serve` makes of a command line, through its own parser and subcommand."""
    from vllm import AsyncEngineArgs
    from vllm.engine.arg_utils import FlexibleArgumentParser
    from vllm.entrypoints.cli.serve import ServeSubcommand

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    namespace = parser.parse_args(["serve", model, *arguments])
    namespace.model = namespace.model_tag  # As the subcommand does. The default is on the Hub.
    return AsyncEngineArgs.from_cli_args(namespace).enable_expert_parallel


def test_variable_turns_expert_parallelism_on(model):
    from vllm import EngineArgs

    config = EngineArgs(model=model, skip_tokenizer_init=True).create_engine_config()
    assert config.parallel_config.enable_expert_parallel is True


@pytest.mark.parametrize(
    ("variable", "config", "flag", "expected"),
    [
        ("1", None, None, True),
        ("", None, None, False),
        ("1", None, "--no-enable-expert-parallel", False),
        ("1", None, DISABLE, False),
        ("1", "disable-expert-parallel: true", None, False),
        ("0", None, "--enable-expert-parallel", True),
        ("1", "port: 8001", None, True),
        ("1", "enable-expert-parallel: false", None, False),
        ("1", "enable_expert_parallel: false", None, False),
        ("0", "enable-expert-parallel: true", None, True),
        ("1", "enable-expert-parallel: false", "--enable-expert-parallel", True),
    ],
)
def test_serve_prefers_flag_to_config_to_variable(
    monkeypatch, tmp_path, model, variable, config, flag, expected
):
    from vllm.engine.arg_utils import EngineArgs, FlexibleArgumentParser

    if "disable" in f"{config} {flag}":
        options = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
        if DISABLE not in options:
            pytest.skip(f"this vLLM has no {DISABLE}")
    monkeypatch.setenv(VARIABLE, variable)
    arguments = [flag] if flag else []
    if config:
        (tmp_path / "serve.yaml").write_text(config)
        arguments += ["--config", str(tmp_path / "serve.yaml")]
    assert served_with(model, *arguments) is expected


def test_a_keyword_wins(monkeypatch, args_class, model):
    assert args_class(model).enable_expert_parallel is True
    assert args_class(model, enable_expert_parallel=False).enable_expert_parallel is False
    monkeypatch.setenv(VARIABLE, "0")
    assert args_class(model, enable_expert_parallel=True).enable_expert_parallel is True


@pytest.mark.parametrize("keywords", [{}, {"enable_expert_parallel": False}])
def test_llm_follows_the_variable_unless_told_otherwise(monkeypatch, model, keywords):
    from vllm import LLM
    from vllm.v1.engine.llm_engine import LLMEngine

    class Stopped(Exception):
        pass

    def stop_before_loading(self, vllm_config, **_):
        raise Stopped(vllm_config.parallel_config.enable_expert_parallel)

    monkeypatch.setattr(LLMEngine, "__init__", stop_before_loading)
    with pytest.raises(Stopped) as stopped:
        LLM(model, skip_tokenizer_init=True, **keywords)
    assert stopped.value.args == (not keywords,)


def test_a_plugins_subclass_and_a_partial_namespace_follow_the_variable(args_class, model):
    subclass = dataclasses.make_dataclass("PluginArgs", [("extra", int, 0)], bases=(args_class,))
    assert subclass.from_cli_args(argparse.Namespace(model=model)).enable_expert_parallel is True


def test_usual_spellings(monkeypatch, args_class, model):
    spellings = dict.fromkeys(("1", "true", "True", "YES", "on", " y "), True)
    spellings |= dict.fromkeys(("0", "false", "FALSE", "no", "Off", ""), False)
    for spelling, expected in spellings.items():
        monkeypatch.setenv(VARIABLE, spelling)
        assert args_class(model).enable_expert_parallel is expected, spelling


def test_another_value_is_an_error_even_beside_a_keyword(monkeypatch, args_class, model):
    monkeypatch.setenv(VARIABLE, "2")
    with pytest.raises(ValueError, match=f"{VARIABLE}='2' is neither true"):
        args_class(model, enable_expert_parallel=True)


def test_vllm_knows_the_variable(monkeypatch, args_class):
    from vllm import envs
    from vllm.platforms import current_platform

    validate_environ = vars(envs).get("validate_environ") or current_platform.validate_environ
    if validate_environ is None:  # What a platform gives for a name that it lacks.
        pytest.skip("this vLLM does not check its variables")
    monkeypatch.setattr("os.environ", {VARIABLE: "1"})
    validate_environ(hard_fail=True)
    monkeypatch.setattr("os.environ", {f"{VARIABLE}_TYPO": "1"})
    with pytest.raises(ValueError, match="Unknown vLLM environment variable"):
        validate_environ(hard_fail=True)


def test_a_dense_model_is_refused_as_with_the_flag(args_class, tmp_path):
    arguments = args_class(write_config(tmp_path, experts=0), skip_tokenizer_init=True)
    with pytest.raises(ValueError, match="when expert parallelism is enabled"):
        arguments.create_engine_config()


def test_the_classes_still_pickle_and_show_their_source(args_class, model):
    assert pickle.loads(pickle.dumps(args_class(model))).enable_expert_parallel is True
    assert f"class {args_class.__name__}" in inspect.getsource(args_class)
