# kubectl apply -k deploy/kubernetes
# docs/kubernetes.md says which images and Secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensorferry
resources:
  - directory.yaml
  - nodes.yaml
  - serving.yaml
# images:
#   - {name: tensorferry, newName: YOUR_REGISTRY/tensorferry, newTag: YOUR_TAG}
#   - {name: tensorferry-vllm, newName: YOUR_REGISTRY/tensorferry-vllm, newTag: YOUR_TAG}
# patches:
#   - path: patches/tls.yaml
#   - path: patches/rdma.yaml
