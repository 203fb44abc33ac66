apiVersion: apps/v1
kind: Deployment
metadata:
  name: steeple-worker
spec:
  template:
    spec:
      containers:
        - name: steeple
          resources:
            # Each rank is a process that keeps a core busy. What /dev/shm holds counts as the pod's memory.
            limits: {cpu: "8", memory: 64Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL's ranks share buffers there, and a pod has only 64 MB without it.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
