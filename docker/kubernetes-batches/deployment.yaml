apiVersion: apps/v1
kind: Deployment
metadata:
  name: headway
spec:
  template:
    spec:
      containers:
        - name: headway
          env:
            - name: HEADWAY_DATABASE_URL  # a variable overrides the `none` in headway.yaml
              valueFrom:
                secretKeyRef: {name: headway-database, key: url}
          resources:
            requests:
              ephemeral-storage: 16Gi  # the model, and up to 1 GiB in /tmp for each upload or validation under way
