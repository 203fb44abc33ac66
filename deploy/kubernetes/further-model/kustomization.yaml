# Keeps only the workers of base, cuda or spyre, to run a further model beside a Steeple that is already deployed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {name: steeple-(gateway|scheduler|internal)}
    patch: |
      {$patch: delete, apiVersion: v1, kind: any, metadata: {name: any}}
