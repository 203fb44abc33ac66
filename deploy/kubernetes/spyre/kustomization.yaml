# Steeple with one Spyre card for each worker. The model and its sizes are ones that IBM lists for one card.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
configMapGenerator:
  - name: steeple-worker-settings
    behavior: merge
    literals:
      - STEEPLE_MODEL=ibm-granite/granite-3.3-8b-instruct
      - STEEPLE_MAX_MODEL_LEN=3072
      - STEEPLE_MAX_NUM_SEQS=16
      # It lasts as long as the pod, so a restarted container does not compile again.
      - STEEPLE_COMPILE_CACHE=/cache/spyre
patches:
  - path: worker.yaml
