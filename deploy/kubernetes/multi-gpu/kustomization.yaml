# Steeple with one model on several NVIDIA GPUs in each worker.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cuda
configMapGenerator:
  - name: steeple-worker-settings
    behavior: merge
    literals:
      - STEEPLE_MODEL=ibm-granite/granite-3.3-8b-instruct
      - STEEPLE_TENSOR_PARALLEL_SIZE=2
patches:
  - path: worker.yaml
# A GPU for each rank.
replacements:
  - source: {kind: ConfigMap, name: steeple-worker-settings, fieldPath: data.STEEPLE_TENSOR_PARALLEL_SIZE}
    targets:
      - select: {kind: Deployment, name: steeple-worker}
        fieldPaths: ["spec.template.spec.containers.[name=steeple].resources.limits.[nvidia.com/gpu]"]
