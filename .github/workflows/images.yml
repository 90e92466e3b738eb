# Tests every push and pull request. Builds each image on main, and publishes them for a v* tag.
name: Test and build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    outputs:
      images: ${{ steps.list.outputs.images }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - name: Install the system packages
        run: |
          sudo apt-get update
          sudo apt-get install --yes make g++ python3 python3-dev python3-venv
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
      - name: List the images
        id: list
        run: |
          images=$(PYTHONPATH=src python3 -m vllm_graft.stage.targets list |
            jq --raw-input 'split(" ") | {target: .[0], release: .[1]}' | jq --slurp --compact-output .)
          echo "images=$images" >>"$GITHUB_OUTPUT"

  image:
    if: github.event_name != 'pull_request'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.test.outputs.images) }}
    env:
      TARGET: ${{ matrix.target }}
      VLLM: ${{ matrix.release }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/free-disk
      - name: Build the image
        run: make image ARGS="--build-arg SOURCE_URL=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Run the tests inside it
        if: matrix.target == 'h100'
        run: |
          make test-image
          docker run --rm --network none vllm-graft:test make test
      - name: Publish it
        if: github.ref_type == 'tag' && vars.REGISTRY != ''
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          USERNAME: ${{ vars.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login --username "$USERNAME" --password-stdin "${REGISTRY%%/*}" <<<"$PASSWORD"
          make push
