# Lets the workers of base or cuda load LoRA adapters from a shared folder. It needs the claim steeple-adapters.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: steeple-worker-settings
    behavior: merge
    literals:
      - STEEPLE_LORA_DIR=/adapters
patches:
  - target: {kind: Deployment, name: "steeple-worker(-prefill)?"}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: adapters, mountPath: /adapters, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: adapters
          persistentVolumeClaim: {claimName: steeple-adapters, readOnly: true}
