# The internal ports are for Steeple's own pods. The metrics port stays open, for Prometheus in any namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: steeple-internal
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: steeple}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [gateway]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: steeple}
      ports:
        - {port: grpc}
    - ports:
        - {port: metrics}
