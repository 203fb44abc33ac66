# CPU workers for an embedding model, which scale on their own. Apply it beside base, cuda or spyre.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../further-model]
nameSuffix: -embedder
labels:
  - pairs: {app.kubernetes.io/component: embedder}
    includeSelectors: true
configMapGenerator:
  - name: steeple-worker-settings
    behavior: replace
    literals:
      - STEEPLE_MODEL=ibm-granite/granite-embedding-30m-english
      - STEEPLE_SERVED_MODEL_NAME=embedder
patches:
  - target: {kind: HorizontalPodAutoscaler}
    # Tokens, since one call may hold a single query or a thousand passages.
    patch: |
      - op: replace
        path: /spec/metrics
        value:
          - type: External
            external:
              metric: {name: steeple_waiting_tokens, selector: {matchLabels: {model: embedder}}}
              target: {type: Value, value: "16384"}
