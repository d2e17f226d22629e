apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-relay
spec:
  replicas: 2
  selector:
    matchLabels: {app: outbox-relay}
  template:
    metadata:
      labels: {app: outbox-relay}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      # OUTBOX_TOTAL_TIMEOUT (10 s) for requests in flight, 5 s to settle, 5 s to flush spans.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: outbox-relay}
      containers:
        - name: relay
          image: outbox-relay:0.2.0
          command: [outbox-relay, run]
          envFrom: [{secretRef: {name: outbox-relay}}]
          env: [{name: OUTBOX_METRICS_ADDRESS, value: "0.0.0.0:9464"}]
          ports: [{name: metrics, containerPort: 9464}]
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 160Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}] # loading a client certificate needs it
      volumes: [{name: tmp, emptyDir: {medium: Memory}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outbox-relay
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: outbox-relay}
