# Mutual TLS, from a Secret with tls.crt, tls.key and ca.crt, as cert-manager writes one.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  template:
    spec:
      containers:
        - name: node
          env:
            - {name: TENSORFERRY_TLS_CERT, value: /run/secrets/tls/tls.crt}
            - {name: TENSORFERRY_TLS_KEY, value: /run/secrets/tls/tls.key}
            - {name: TENSORFERRY_TLS_CA, value: /run/secrets/tls/ca.crt}
            - {name: TENSORFERRY_TLS_CLIENT_CA, value: /run/secrets/tls/ca.crt}
          volumeMounts:
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tls}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  template:
    spec:
      containers:
        - name: vllm
          env:
            - {name: TENSORFERRY_TLS_CERT, value: /run/secrets/tls/tls.crt}
            - {name: TENSORFERRY_TLS_KEY, value: /run/secrets/tls/tls.key}
            - {name: TENSORFERRY_TLS_CA, value: /run/secrets/tls/ca.crt}
            - {name: TENSORFERRY_TLS_CLIENT_CA, value: /run/secrets/tls/ca.crt}
          volumeMounts:
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tls}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  template:
    spec:
      containers:
        - name: vllm
          env:
            - {name: TENSORFERRY_TLS_CERT, value: /run/secrets/tls/tls.crt}
            - {name: TENSORFERRY_TLS_KEY, value: /run/secrets/tls/tls.key}
            - {name: TENSORFERRY_TLS_CA, value: /run/secrets/tls/ca.crt}
            - {name: TENSORFERRY_TLS_CLIENT_CA, value: /run/secrets/tls/ca.crt}
          volumeMounts:
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tls}
