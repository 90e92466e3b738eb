"""What `vllm serve` makes of its arguments, short of starting."""


def configure(model, *options):
    """The parsed arguments and the engine's configuration."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args([f"--model={model}", *options])
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    return parsed, arguments.create_engine_config(headless=parsed.headless)
