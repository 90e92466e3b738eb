# DP4 x TP4 with expert parallelism, on two machines of eight GPUs. See docs/operate.md.
#
#   first:   HEAD_ADDRESS=10.0.0.1 OWN_ADDRESS=10.0.0.1 docker compose up head
#   second:  HEAD_ADDRESS=10.0.0.1 OWN_ADDRESS=10.0.0.2 docker compose up worker
name: vllm-graft

x-node: &node
  image: ${IMAGE:-vllm-graft:0.2.0-vllm0.36.0-h100}
  # vLLM's processes reach each other on ports that they pick as they start.
  network_mode: host
  ipc: host
  ulimits:
    memlock: -1
  environment:
    VLLM_HOST_IP: ${OWN_ADDRESS:?set it to the address at which the other machine reaches this one}
    HF_HOME: /cache/huggingface
    # Half an hour to download the weights and compile, as the image's health check allows.
    VLLM_ENGINE_READY_TIMEOUT_S: "1800"
    # Passed on where they are set.
    HF_TOKEN:
    VLLM_API_KEY:
    VLLM_GRAFT_KERNELS:
    GLOO_SOCKET_IFNAME:
    NCCL_SOCKET_IFNAME:
  volumes:
    - cache:/cache
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 8
            capabilities: [gpu]

services:
  head:
    <<: *node
    profiles: [head]
    command:
      - ${MODEL:-Qwen/Qwen3.6-35B-A3B-FP8}
      - --data-parallel-size=4
      - --tensor-parallel-size=4
      - --enable-expert-parallel
      - --distributed-timeout-seconds=1800
      - --nnodes=2
      - --node-rank=0
      - --master-addr=${HEAD_ADDRESS:?set it to the address of the first machine}

  worker:
    <<: *node
    profiles: [worker]
    command:
      - ${MODEL:-Qwen/Qwen3.6-35B-A3B-FP8}
      - --data-parallel-size=4
      - --tensor-parallel-size=4
      - --enable-expert-parallel
      - --distributed-timeout-seconds=1800
      - --nnodes=2
      - --node-rank=1
      - --master-addr=${HEAD_ADDRESS:?set it to the address of the first machine}
      - --headless

volumes:
  cache:
