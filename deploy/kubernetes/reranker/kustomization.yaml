# CPU workers for a reranker, which scale on their own. Apply it beside base, cuda or spyre.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../further-model]
nameSuffix: -reranker
labels:
  - pairs: {app.kubernetes.io/component: reranker}
    includeSelectors: true
configMapGenerator:
  - name: steeple-worker-settings
    behavior: replace
    literals:
      - STEEPLE_MODEL=cross-encoder/ms-marco-MiniLM-L6-v2
      - STEEPLE_SERVED_MODEL_NAME=reranker
patches:
  - target: {kind: HorizontalPodAutoscaler}
    # Tokens, since one call may hold a single query or a thousand passages.
    patch: |
      - op: replace
        path: /spec/metrics
        value:
          - type: External
            external:
              metric: {name: steeple_waiting_tokens, selector: {matchLabels: {model: reranker}}}
              target: {type: Value, value: "16384"}
