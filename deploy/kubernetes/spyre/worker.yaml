apiVersion: apps/v1
kind: Deployment
metadata:
  name: steeple-worker
spec:
  # There may be no spare card for an extra pod.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      # IBM's operator refuses a pod that asks for a card without it.
      schedulerName: spyre-scheduler
      containers:
        - name: steeple
          image: steeple-worker-spyre
          args: [worker, --device=spyre, --tensor-parallel-size=1]
          resources:
            # As many cards as --tensor-parallel-size.
            limits: {ibm.com/spyre_pf: 1, cpu: "8", memory: 64Gi}
          securityContext:
            # Where IBM's set-up script and compiler write is not documented.
            readOnlyRootFilesystem: false
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
