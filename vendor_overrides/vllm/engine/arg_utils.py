# Description: Turn expert parallelism on with VLLM_ENABLE_EXPERT_PARALLEL
#  Containers are often configured by environment alone, and vLLM has only the flag. The variable
#  sets the flag's default, so an explicit flag, keyword or --config value wins, false included.
#  It also refuses a DeepEP back end that is not installed, or cannot run the expert-parallel size,
#  before any worker starts. Stock asserts in the workers, for some sizes after the weights load.
# Kind: feature
# Upstream: not submitted
# Proof: tests/proofs/test_expert_parallel_variable.py::test_variable_turns_expert_parallelism_on
# Proof: tests/proofs/test_deepep_refusal.py::test_a_missing_deepep_is_named_with_the_option
# Proof: tests/proofs/test_deepep_refusal.py::test_a_size_that_deepep_cannot_run_is_refused
from vllm._graft import run_stock

run_stock(globals())


def _add_expert_parallel_variable() -> None:
    """Change the stock classes in place. A function, to keep our names out of their module."""
    import functools
    import inspect
    import logging
    import os

    import yaml
    from vllm import envs
    from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser

    variable, field = "VLLM_ENABLE_EXPERT_PARALLEL", "enable_expert_parallel"
    true, false = ("1", "true", "yes", "on", "t", "y"), ("0", "false", "no", "off", "f", "n")

    def requested() -> bool:
        value = os.environ.get(variable, "")
        spelling = value.strip().lower()
        if spelling and spelling not in true + false:
            raise ValueError(
                f"{variable}={value!r} is neither true ({', '.join(true)}) "
                f"nor false ({', '.join(false)})."
            )
        return spelling in true

    envs.environment_variables[variable] = requested

    # None stands for "not given" until __post_init__. Each dataclass has the default baked into its
    # own __init__; subclasses that are defined later take it from the field.
    EngineArgs.__dataclass_fields__[field].default = None
    for cls in (EngineArgs, AsyncEngineArgs):
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        cls.__init__.__defaults__ = tuple(
            None if parameter.name == field else parameter.default
            for parameter in parameters
            if parameter.kind is not parameter.KEYWORD_ONLY
        )

    stock_post_init = EngineArgs.__post_init__
    stock_add_cli_args = EngineArgs.add_cli_args
    stock_create_engine_config = EngineArgs.create_engine_config
    # Private in 0.10.1.1.
    (loader,) = {"load_config_file", "_load_config_file"} & vars(FlexibleArgumentParser).keys()
    stock_load_config_file = getattr(FlexibleArgumentParser, loader)

    @functools.wraps(stock_post_init)
    def post_init(self: EngineArgs) -> None:
        default = requested()
        if self.enable_expert_parallel is None:
            self.enable_expert_parallel = default
        stock_post_init(self)

    @functools.wraps(stock_add_cli_args)
    def add_cli_args(parser: FlexibleArgumentParser) -> FlexibleArgumentParser:
        parser = stock_add_cli_args(parser)
        parser.set_defaults(**{field: requested()})
        return parser

    @functools.wraps(stock_create_engine_config)
    def create_engine_config(self: EngineArgs, *args: object, **kwargs: object) -> object:
        # vLLM logs only non-default arguments, and its error for a dense model names no cause.
        try:
            return stock_create_engine_config(self, *args, **kwargs)
        finally:
            if requested():
                outcome = "on" if self.enable_expert_parallel else "off, as an argument asks"
                logger = logging.getLogger("vllm.graft")
                logger.info("%s is set; expert parallelism is %s", variable, outcome)

    @functools.wraps(stock_load_config_file)
    def load_config_file(self: FlexibleArgumentParser, file_path: str) -> list[str]:
        # Stock drops a YAML false, which is harmless only while false is the default.
        arguments = stock_load_config_file(self, file_path)
        negation = "--no-enable-expert-parallel"
        if requested() and negation not in arguments:
            with open(file_path) as file:
                config = {key.replace("-", "_"): v for key, v in yaml.safe_load(file).items()}
            if config.get(field) is False:
                arguments.append(negation)
        return arguments

    EngineArgs.__post_init__ = post_init
    EngineArgs.add_cli_args = staticmethod(add_cli_args)
    EngineArgs.create_engine_config = create_engine_config
    setattr(FlexibleArgumentParser, loader, load_config_file)


def _refuse_unusable_deepep() -> None:
    import functools
    import importlib.util

    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    # The sizes in DeepEP's table of configs, and what its Buffer asserts in either mode.
    high_throughput_sizes = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
    ranks_per_node = 8

    def check(parallel) -> None:
        if hasattr(parallel, "all2all_backend"):
            backend, option = parallel.all2all_backend, "--all2all-backend"
        else:
            backend, option = envs.VLLM_ALL2ALL_BACKEND, "VLLM_ALL2ALL_BACKEND"
        if not str(backend).startswith("deepep"):
            return
        # Not imported: that would load CUDA's libraries into the front end.
        if importlib.util.find_spec("deep_ep") is None:
            raise ValueError(
                f"{option}={backend} needs DeepEP, and the deep_ep package is not installed. "
                f"Use an image that has it, or leave {option} unset."
            )
        data, tensor = parallel.data_parallel_size, parallel.tensor_parallel_size
        context = getattr(parallel, "prefill_context_parallel_size", 1)
        if not parallel.enable_expert_parallel or data * context == 1:
            return  # No token goes through DeepEP.
        size = data * context * tensor
        if backend == "deepep_high_throughput" and size not in high_throughput_sizes:
            sizes = ", ".join(map(str, high_throughput_sizes))
        elif backend == "deepep_low_latency" and size > ranks_per_node and size % ranks_per_node:
            sizes = f"2 to {ranks_per_node}, or a multiple of {ranks_per_node}"
        else:
            return
        layout = f"DP {data} x TP {tensor}" + (f" x PCP {context}" if context > 1 else "")
        raise ValueError(
            f"{option}={backend} cannot run {size} expert-parallel ranks ({layout}). "
            f"DeepEP takes {sizes}. Change the layout, or leave {option} unset."
        )

    stock_create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(stock_create_engine_config)
    def create_engine_config(self: EngineArgs, *args: object, **kwargs: object) -> object:
        config = stock_create_engine_config(self, *args, **kwargs)
        check(config.parallel_config)
        return config

    EngineArgs.create_engine_config = create_engine_config


_add_expert_parallel_variable()
_refuse_unusable_deepep()
