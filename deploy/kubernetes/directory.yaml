# One Valkey server, with nothing on disk: if it restarts, the nodes announce what they hold.
# For failover, run Valkey behind Sentinel instead, and change the URL in nodes.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: directory
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two servers at once would be two clusters.
  selector:
    matchLabels: {app: directory}
  template:
    metadata:
      labels: {app: directory}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          command: [valkey-server]
          args:
            - --requirepass
            - $(PASSWORD)
            - --save
            - ""
            - --maxmemory
            - 3gb
            - --maxmemory-policy
            - noeviction
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: directory, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: directory
spec:
  selector: {app: directory}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
