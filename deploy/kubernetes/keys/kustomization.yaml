# Gives the gateways a keys file. It needs keys.toml in the secret steeple-keys: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: steeple-gateway
      spec:
        template:
          spec:
            containers:
              - name: steeple
                env:
                  - {name: STEEPLE_KEYS, value: /etc/steeple/keys.toml}
                volumeMounts:
                  # The whole folder, since the kubelet never updates a file that is mounted by subPath.
                  - {name: keys, mountPath: /etc/steeple, readOnly: true}
            volumes:
              - name: keys
                secret: {secretName: steeple-keys}
