# Run to completion before the relays roll out. Both read the secret `outbox-relay`, which holds
# OUTBOX_DATABASE_URL and OUTBOX_ENCRYPTION_KEY.
apiVersion: batch/v1
kind: Job
metadata:
  name: outbox-relay-migrate
spec:
  backoffLimit: 5
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: migrate
          image: outbox-relay:0.2.0
          command: [outbox-relay, migrate]
          envFrom: [{secretRef: {name: outbox-relay}}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
