# It keeps nothing on disk: routers put their open streams back, and rates start afresh.
# It has no probe, since it logs an error for each connection without TLS.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: valkey
  labels: &valkey {app.kubernetes.io/component: valkey}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would each count half of the streams.
  selector:
    matchLabels: *valkey
  template:
    metadata:
      labels: *valkey
    spec:
      containers:
        - name: valkey
          image: valkey/valkey:9.1-alpine
          command: [valkey-server, /etc/valkey/valkey.conf]
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 128Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/valkey, readOnly: true}
      volumes:
        - name: config
          configMap: {name: valkey}
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
  labels: &valkey {app.kubernetes.io/component: valkey}
spec:
  selector: *valkey
  ports:
    - {name: valkey, port: 6379}
