apiVersion: apps/v1
kind: Deployment
metadata:
  name: headway
  labels: {app.kubernetes.io/name: headway}
spec:
  # No `replicas`: each apply would undo what the autoscaler has done.
  selector:
    matchLabels: {app.kubernetes.io/name: headway}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # takes a spare GPU
  progressDeadlineSeconds: 2400  # the image's pull, and all that the startup probe allows
  template:
    metadata:
      labels: {app.kubernetes.io/name: headway}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 140  # the pause of 10 s, the drain of 120, 5 to close connections, and 5 to spare
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: headway}
      containers:
        - name: headway
          image: headway:cuda  # replace it with one that you have built and pushed
          args:
            - --config=/etc/headway/config/headway.yaml
            - --api-keys-file=/etc/headway/keys/keys.toml
          env:
            - {name: HEADWAY_HOST, value: 0.0.0.0}
            - {name: HEADWAY_PORT, value: "8000"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: headway-hub, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # No limit on the CPU: throttling would show as gaps in every stream.
            requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          startupProbe:  # 30 minutes to download and load the model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          livenessProbe:  # not /ready: that fails while the engine restarts, and a kill would lose the open requests
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            preStop:  # it serves on until every proxy has heard that it is leaving
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/headway/config, readOnly: true}
            - {name: keys, mountPath: /etc/headway/keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: headway}
        - name: keys
          secret: {secretName: headway-keys}
        - name: cache  # models and compiled kernels
          emptyDir: {}
        - name: tmp  # for libraries' temporary files, and uploads: on disk, since they would count against the memory
          emptyDir: {}
        - name: shm  # the default of 64 MiB is too little for NCCL
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
