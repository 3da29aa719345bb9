apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
  labels: &router {app.kubernetes.io/component: router}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: *router
  template:
    metadata:
      labels: *router
      annotations: {kubectl.kubernetes.io/default-container: router}
    spec:
      terminationGracePeriodSeconds: 660 # preStop, then the config's drain_timeout.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *router
      containers:
        - name: router
          image: warmlane
          args:
            - router
            - --config=/etc/warmlane/warmlane.toml
            - --listen=0.0.0.0:50051
            - --local-listen=unix:/tmp/router.sock
            - --health-listen=0.0.0.0:8081
            - --internal-tls=/etc/internal-tls
            - --state-dir=/tmp/state # Usage records wait there until the database has them.
            - --engine=dns:engines:50052
            - --warmer=warmer:50053
            - --valkey=valkeys://valkey:6379
          envFrom:
            - configMapRef: {name: telemetry}
            - secretRef: {name: keys}
          env:
            - {name: OTEL_METRICS_EXPORTER, value: prometheus}
            - {name: OTEL_EXPORTER_PROMETHEUS_HOST, value: 0.0.0.0}
            - {name: OTEL_EXPORTER_PROMETHEUS_PORT, value: "9464"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "1", memory: 1280Mi} # The config's router_memory, and the process.
            limits: {memory: 1280Mi}
          startupProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 2
            failureThreshold: 30
          # It does not ask for an engine: without one, callers should still hear why.
          readinessProbe:
            grpc: {port: 8081, service: readiness}
            periodSeconds: 3
            timeoutSeconds: 3
            successThreshold: 2 # Time for a new router to link to the engines.
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 45} # It leaves the Service, and then its connections reach their age.
          volumeMounts:
            - {name: config, mountPath: /etc/warmlane, readOnly: true}
            - {name: public-tls, mountPath: /etc/public-tls, readOnly: true}
        # In the router's pod, so that it needs no certificate to call it, and stops with it.
        - name: gateway
          image: warmlane
          args:
            - gateway
            - --config=/etc/warmlane/warmlane.toml
            - --listen=0.0.0.0:8080
            - --router=unix:/tmp/router.sock
          envFrom:
            - configMapRef: {name: telemetry}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          # Not /health, which fails while there is no engine, and would take the router out too.
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 3
          lifecycle:
            preStop:
              sleep: {seconds: 45}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/warmlane, readOnly: true}
            - {name: public-tls, mountPath: /etc/public-tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: config}
        - name: public-tls
          secret: {secretName: public-tls, optional: true, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: router
  labels: &router {app.kubernetes.io/component: router}
spec:
  selector: *router
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
  labels: &router {app.kubernetes.io/component: router}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: *router
