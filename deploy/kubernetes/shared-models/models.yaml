apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi} # A conversion holds the checkpoint, an F16 copy and the result.
