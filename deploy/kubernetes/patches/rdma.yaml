# RDMA on the host's own network. Use your device plugin's name for the resource, and your
# fabric's lossless traffic class.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  template:
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: node
          env:
            - {name: TENSORFERRY_RDMA_TRAFFIC_CLASS, value: "0"}
          resources:
            limits: {rdma/hca: "1"}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  template:
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: vllm
          env:
            - {name: TENSORFERRY_RDMA_TRAFFIC_CLASS, value: "0"}
          resources:
            limits: {rdma/hca: "1"}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  template:
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: vllm
          env:
            - {name: TENSORFERRY_RDMA_TRAFFIC_CLASS, value: "0"}
          resources:
            limits: {rdma/hca: "1"}
          securityContext:
            capabilities: {add: [IPC_LOCK]}
