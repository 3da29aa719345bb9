# One replica, since it owns its volume. No request waits for it, so it has no disruption budget.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: warmer
  labels: &warmer {app.kubernetes.io/component: warmer}
spec:
  replicas: 1
  serviceName: warmer
  selector:
    matchLabels: *warmer
  template:
    metadata:
      labels: *warmer
    spec:
      terminationGracePeriodSeconds: 30 # Its last save takes up to 20 s.
      containers:
        - name: warmer
          image: warmlane
          args:
            - warmer
            - --config=/etc/warmlane/warmlane.toml
            - --state-dir=/var/lib/warmlane
            - --listen=0.0.0.0:50053
            - --health-listen=0.0.0.0:8081
            - --internal-tls=/etc/internal-tls
            - --engine=dns:engines:50052
          envFrom:
            - configMapRef: {name: telemetry}
            - secretRef: {name: keys} # The config names them.
          ports:
            - {name: grpc, containerPort: 50053}
            - {name: health, containerPort: 8081}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          startupProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 8081, service: readiness}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/warmlane, readOnly: true}
            - {name: state, mountPath: /var/lib/warmlane}
      volumes:
        - name: config
          configMap: {name: config}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: warmer
  labels: &warmer {app.kubernetes.io/component: warmer}
spec:
  selector: *warmer
  ports:
    - {name: grpc, port: 50053}
