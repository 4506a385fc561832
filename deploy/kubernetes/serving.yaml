# vLLM as a prefill/decode pair behind its router. Decode reads a request's KV cache straight from
# the prefill pod, and both keep prefixes in the cluster, through their own host's node.
apiVersion: v1
kind: ConfigMap
metadata:
  name: serving
data:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app: prefill}
  template:
    metadata:
      labels: {app: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8100"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        # It gives up after a few minutes, since the engine can run while the directory is down.
        - name: await-node
          image: tensorferry-vllm
          command: [sh, -c]
          args:
            - >-
              for try in `seq 60`; do
              python3 -c 'from urllib.request import urlopen; urlopen("http://node:9460/readyz", timeout=2)'
              2>/dev/null && exit; sleep 2; done; echo "This host's node is not ready." >&2
      containers:
        - name: vllm
          image: tensorferry-vllm
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --host=$(POD_IP)
            - --port=8100
            - --kv-transfer-config
            - >-
              {"kv_connector": "TensorferryConnector",
              "kv_connector_module_path": "tensorferry.integrations.vllm",
              "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config":
              {"listen": "[$(POD_IP)]:0", "store": "/run/tensorferry/node.sock"}}
          env:
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: serving, key: model}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: TENSORFERRY_TOKEN_FILE, value: /run/secrets/tokens}
            - {name: TENSORFERRY_SOCKET_DIR, value: /run/tensorferry}
          ports:
            - {name: http, containerPort: 8100}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: sockets, mountPath: /run/tensorferry}
            - {name: tokens, mountPath: /run/secrets/tokens, readOnly: true}
            - {name: shm, mountPath: /dev/shm}  # For vLLM itself.
      volumes:
        - name: sockets
          hostPath: {path: /run/tensorferry, type: DirectoryOrCreate}
        - name: tokens
          secret: {secretName: tokens}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: prefill
spec:
  selector: {app: prefill}
  ports:
    - {name: http, port: 8100, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 1
  selector:
    matchLabels: {app: decode}
  template:
    metadata:
      labels: {app: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8200"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        # It gives up after a few minutes, since the engine can run while the directory is down.
        - name: await-node
          image: tensorferry-vllm
          command: [sh, -c]
          args:
            - >-
              for try in `seq 60`; do
              python3 -c 'from urllib.request import urlopen; urlopen("http://node:9460/readyz", timeout=2)'
              2>/dev/null && exit; sleep 2; done; echo "This host's node is not ready." >&2
      containers:
        - name: vllm
          image: tensorferry-vllm
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --host=$(POD_IP)
            - --port=8200
            - --kv-transfer-config
            - >-
              {"kv_connector": "TensorferryConnector",
              "kv_connector_module_path": "tensorferry.integrations.vllm",
              "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config":
              {"listen": "[$(POD_IP)]:0", "store": "/run/tensorferry/node.sock"}}
          env:
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: serving, key: model}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: TENSORFERRY_TOKEN_FILE, value: /run/secrets/tokens}
            - {name: TENSORFERRY_SOCKET_DIR, value: /run/tensorferry}
          ports:
            - {name: http, containerPort: 8200}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: sockets, mountPath: /run/tensorferry}
            - {name: tokens, mountPath: /run/secrets/tokens, readOnly: true}
            - {name: shm, mountPath: /dev/shm}  # For vLLM itself.
      volumes:
        - name: sockets
          hostPath: {path: /run/tensorferry, type: DirectoryOrCreate}
        - name: tokens
          secret: {secretName: tokens}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  selector: {app: decode}
  ports:
    - {name: http, port: 8200, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 1
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: router
          image: tensorferry-vllm
          command: [vllm-router]
          args:
            - --vllm-pd-disaggregation
            - --host=0.0.0.0
            - --port=8000
            - --prefill
            - http://prefill:8100
            - --decode
            - http://decode:8200
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
