# Fails from the day that vLLM has a new release until the kit has been rebased onto it. The run's
# summary says whether `graft rebase` does that alone, and names each missing or changed symbol.
name: Check the newest vLLM

on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:
    inputs:
      release:
        description: The vLLM release to check
        default: latest

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install graft
        run: python -m pip install .
      - name: Give each change a verdict
        shell: bash
        env:
          RELEASE: ${{ inputs.release || 'latest' }}
        run: graft check --kit . --markdown -- "$RELEASE" | tee -a "$GITHUB_STEP_SUMMARY"
