"""The `verify` command and its table."""

from __future__ import annotations

import signal
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from vllm_graft.cli.common import chosen_install, heading, summary
from vllm_graft.cli.output import BOLD, DIM, GREEN, RED, Output
from vllm_graft.cli.server_status import describe_outcome
from vllm_graft.errors import Problem, UsageError, refusal
from vllm_graft.verify.prompts import PROMPTS
from vllm_graft.verify.sides import Row, Sides

_HINTS = {
    "differs": "serve with VLLM_GRAFT_KERNELS=0, and report this table with the model's name",
    "drafts differ": "set draft_lm_head_quantization: too many of our drafts would be rejected",
    "top logits differ": "serve with VLLM_GRAFT_KERNELS=0, and report this table",
    "unknown": "stock vLLM gives values that are not finite on this model: check the checkpoint",
}


def verify(args: Namespace, output: Output) -> int:
    task = {name: getattr(args, name) for name in ("model", "tokens", "vllm_arguments")}
    task |= {"batches": sorted(set(args.batches)), "prompts": _prompts(args.prompts)}
    install = chosen_install(args, output)
    if not (install.site / "vllm" / "_graft").is_dir():
        raise refusal(
            f"the vLLM in {install.site} holds no kit, so it has none of our kernels",
            "run scripts/patch_ops.sh, which applies the kit and compiles them",
        )
    heading(output, install, None)
    site = install.site if args.site else None
    sides = Sides(args.python or sys.executable, site, args.verbose, output.status)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        kernels, rows = sides.verify(task)
    finally:
        signal.signal(signal.SIGTERM, previous)

    for outcome in kernels:
        output.line(describe_outcome(outcome), DIM)
    _print_table(output, rows)
    verdicts = {row.comparison.verdict for row in rows}
    if any(row.drafts and row.drafts.verdict == "differs" for row in rows):
        verdicts.add("drafts differ")
    if any(row.top_logits and row.top_logits.verdict == "differs" for row in rows):
        verdicts.add("top logits differ")
    ok = verdicts == {"agrees"}
    output.data(
        summary(install, None, ok=ok)
        | {"model": args.model, "kernels": kernels, "batches": [asdict(row) for row in rows]}
    )
    if ok:
        output.line("Our kernels agree with stock as closely as stock agrees with itself", BOLD)
    for verdict in sorted(verdicts & set(_HINTS)):
        output.hint(_HINTS[verdict])
    return 0 if ok else 1


def _prompts(path: Path | None) -> list[str]:
    if path is None:
        return list(PROMPTS)
    hint = "give a UTF-8 text file with one prompt on each line"
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise UsageError(Problem(reason, hint, file=str(path))) from None
    if prompts := [line for line in text.splitlines() if line.strip()]:
        return prompts
    raise UsageError(Problem("it holds no prompt", hint, file=str(path)))


def _print_table(output: Output, rows: list[Row]) -> None:
    def cells(*values: object) -> str:
        return "".join(f"{value:>13}" for value in values)[8:]

    output.row("verdict", BOLD, cells("batch", "stock gap", "our gap", "stock tok/s", "our tok/s"))
    for row in rows:
        result, speeds = row.comparison, (row.stock_speed, row.our_speed)
        gaps = (result.stock_gap, result.our_gap)
        text = cells(
            row.batch,
            *("not finite" if gap is None else f"{gap:.4f}" for gap in gaps),
            *(f"{speed:,.0f}" for speed in speeds),
        )
        style = GREEN if result.verdict == "agrees" else RED
        output.row(result.verdict, style, f"{text}  {row.our_speed / row.stock_speed:.2f}x")
        if drafts := row.drafts:
            same = f"{drafts.checked - drafts.missed:,} of {drafts.checked:,}"
            style = GREEN if drafts.verdict == "agrees" else RED
            output.row(drafts.verdict, style, f"{cells(row.batch)}  {same} drafts are stock's")
        if top := row.top_logits:
            same = f"{top.checked - top.missed:,} of {top.checked:,} tokens have the whole head's"
            text = f"{cells(row.batch)}  {same} best logits, from {top.rescored:,.0f} rows a step"
            output.row(top.verdict, GREEN if top.verdict == "agrees" else RED, text)
