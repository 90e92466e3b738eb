# DP4 x TP4 with expert parallelism, on two pods of eight GPUs. See docs/operate.md.
# Set `image` to your registry's copy; the worker takes it from the leader.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm-graft
spec:
  replicas: 1
  # The leader is not ready until the worker has joined it.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    # No rank can rejoin a running server.
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels:
          role: leader
      spec:
        # Or a Service named `vllm` in the namespace would set VLLM_PORT.
        enableServiceLinks: false
        containers:
          - name: vllm
            image: &image vllm-graft:0.2.0-vllm0.36.0-h100
            args:
              - &model Qwen/Qwen3.6-35B-A3B-FP8
              - --data-parallel-size=4
              - --tensor-parallel-size=4
              - --enable-expert-parallel
              - --distributed-timeout-seconds=1800
              - --nnodes=2
              - --node-rank=0
              # It listens there, so it takes its address and not its name.
              - --master-addr=$(VLLM_HOST_IP)
            env: &env
              - name: VLLM_HOST_IP
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIP
              - name: HF_HOME
                value: /cache/huggingface
              - name: VLLM_ENGINE_READY_TIMEOUT_S
                value: "1800"
            # For HF_TOKEN and VLLM_API_KEY.
            envFrom: &secrets
              - secretRef:
                  name: vllm-graft
                  optional: true
            ports:
              - name: http
                containerPort: 8000
            # Half an hour to download the weights and compile. vLLM's two limits above match it.
            startupProbe:
              httpGet: &health
                path: /health
                port: http
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 180
            readinessProbe:
              httpGet: *health
              periodSeconds: 5
              timeoutSeconds: 5
            livenessProbe:
              httpGet: *health
              periodSeconds: 10
              timeoutSeconds: 5
            resources: &resources
              limits:
                nvidia.com/gpu: "8"
            volumeMounts: &mounts
              - name: shared-memory
                mountPath: /dev/shm
              - name: cache
                mountPath: /cache
        volumes: &volumes
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: 16Gi
          - name: cache
            emptyDir: {}
    workerTemplate:
      spec:
        enableServiceLinks: false
        containers:
          - name: vllm
            image: *image
            args:
              - *model
              - --data-parallel-size=4
              - --tensor-parallel-size=4
              - --enable-expert-parallel
              - --distributed-timeout-seconds=1800
              - --nnodes=2
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            env: *env
            envFrom: *secrets
            resources: *resources
            volumeMounts: *mounts
        volumes: *volumes
---
# The controller owns the Service that has the set's own name.
apiVersion: v1
kind: Service
metadata:
  name: vllm-graft-api
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: vllm-graft
    role: leader
  ports:
    - name: http
      port: 8000
      targetPort: http
