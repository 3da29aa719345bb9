apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
  labels: &engine {app.kubernetes.io/component: engine}
spec:
  # An old engine drains only once a new one is warm, and routers have had time to find it.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 10
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: &pods {app.kubernetes.io/component: engine, model: default}
  template:
    metadata:
      labels: *pods
    spec:
      terminationGracePeriodSeconds: 630 # Over --drain-timeout.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *pods
      containers:
        - name: engine
          image: warmlane
          args:
            - engine
            - --name=default
            # A commit, since an answer fails over only to a pod with the same file.
            - --model=HuggingFaceTB/SmolLM2-360M-Instruct@a10cc1512eabd3dde888204e902eca88bddb4951
            - --listen=0.0.0.0:50052
            - --health-listen=0.0.0.0:8081
            - --internal-tls=/etc/internal-tls
            - --warming-timeout=3m
            - --drain-timeout=605s
          envFrom:
            - configMapRef: {name: telemetry}
            - secretRef: {name: hugging-face, optional: true}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: health, containerPort: 8081}
          # The engine sizes its threads and its KV cache by these. Whole CPUs and equal limits
          # make the pod Guaranteed, and fit for cores of its own.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          # With no service named, a probe passes once the engine is warm.
          startupProbe:
            grpc: {port: 8081}
            periodSeconds: 5
            failureThreshold: 360 # 30 minutes to download, convert and warm up.
          readinessProbe:
            grpc: {port: 8081}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            timeoutSeconds: 10
          volumeMounts:
            - {name: models, mountPath: /var/cache/warmlane}
      volumes:
        - name: models
          emptyDir: {} # Each pod downloads its own. The shared-models overlay has one for all.
---
apiVersion: v1
kind: Service
metadata:
  name: engines
  labels: &engine {app.kubernetes.io/component: engine}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # The warmer must reach an engine to make it ready.
  selector: *engine
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engine
  labels: {app.kubernetes.io/component: engine}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: engine, model: default}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: engine
  labels: {app.kubernetes.io/component: engine}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: engine}
  minReplicas: 2
  maxReplicas: 8
  # CPU use is no signal, since batch tenants and shadows fill whatever is idle.
  metrics:
    - type: External
      external:
        metric:
          name: warmlane_interactive_wait_seconds # From deploy/monitoring/adapter.yaml.
          selector:
            matchLabels: {model: default}
        target: {type: Value, value: "2"}
  # A wait says that engines are short, but not by how many. So it moves by one, and looks again.
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies:
        - {type: Pods, value: 1, periodSeconds: 900}
