"""The cache behind the make targets, when it is shared and when a setup was cut short."""

from concurrent.futures import ThreadPoolExecutor

from tests.stage.checkout import ROOT, run


def shell(script, folder):
    return run("bash", "-euc", f'source "$0"; {script}', ROOT / "scripts/common.sh", cwd=folder)


def test_concurrent_callers_build_once_and_all_wait_for_it(tmp_path):
    script = """
        fill() { echo built >>count; mkdir "$1"; sleep 0.5; echo whole >"$1/file"; }
        build_once entry fill
        cat entry/file
    """
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(shell, [script] * 3, [tmp_path] * 3))
    assert [result.stdout.splitlines()[-1] for result in results] == ["whole"] * 3
    assert (tmp_path / "count").read_text() == "built\n"


def test_what_a_failed_or_killed_build_left_is_thrown_away(tmp_path):
    for ending in ("false", "kill -9 $BASHPID"):
        script = f'fill() {{ mkdir "$1"; touch "$1/half"; {ending}; true; }}; build_once entry fill'
        assert shell(script, tmp_path).returncode != 0
        assert [path.name for path in (tmp_path / "entry").iterdir()] == ["half"]
    assert shell('fill() { mkdir "$1"; }; build_once entry fill', tmp_path).returncode == 0
    assert [path.name for path in (tmp_path / "entry").iterdir()] == [".complete"]


def test_a_missing_tool_comes_with_the_command_that_installs_it(tmp_path):
    result = shell("need no-such-tool its-package", tmp_path)
    assert result.returncode == 1
    assert "apt-get install its-package" in result.stdout
