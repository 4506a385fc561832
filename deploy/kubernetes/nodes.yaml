# A node on every host. Pods reach their own through the socket in /run/tensorferry.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  selector:
    matchLabels: {app: node}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # A host's folders serve one node at a time.
  minReadySeconds: 30
  template:
    metadata:
      labels: {app: node}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9460"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300  # SIGTERM writes up to the whole capacity to disk.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsUser: 0  # The kubelet makes a hostPath's folder for root.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: node
          image: tensorferry
          command: [tensorferry, serve]
          args:  # Brackets suit IPv4 and IPv6 alike.
            - --listen=[$(POD_IP)]:7460
            - --listen=/run/tensorferry/node.sock
            - --advertise=$(POD_IP)
            - --metrics=[$(POD_IP)]:9460
            - --capacity=$(CAPACITY)
            - --dir=/var/lib/tensorferry
            - --disk-capacity=$(DISK_CAPACITY)
            - --flush-every=30
          env:
            - {name: CAPACITY, value: 16Gi}  # Keep the memory limit above it.
            - {name: DISK_CAPACITY, value: 64Gi}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: DIRECTORY_PASSWORD
              valueFrom:
                secretKeyRef: {name: directory, key: password}
            - {name: TENSORFERRY_DIRECTORY, value: "valkey://:$(DIRECTORY_PASSWORD)@directory:6379"}
            - {name: TENSORFERRY_TOKEN_FILE, value: /run/secrets/tokens}
          ports:
            - {name: store, containerPort: 7460}
            - {name: metrics, containerPort: 9460}
          # The port opens once the node has allocated its memory, read its disk and joined.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            failureThreshold: 120
          # It ignores the directory: a restart would not bring that back.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 20Gi}
            limits: {memory: 20Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/tensorferry}
            - {name: disk, mountPath: /var/lib/tensorferry}
            - {name: tokens, mountPath: /run/secrets/tokens, readOnly: true}
      volumes:
        - name: sockets
          hostPath: {path: /run/tensorferry, type: DirectoryOrCreate}
        - name: disk
          hostPath: {path: /var/lib/tensorferry, type: DirectoryOrCreate}
        - name: tokens
          secret: {secretName: tokens}
---
# The node of the caller's own host, while that is ready.
apiVersion: v1
kind: Service
metadata:
  name: node
spec:
  selector: {app: node}
  internalTrafficPolicy: Local
  ports:
    - {name: metrics, port: 9460, targetPort: metrics}
