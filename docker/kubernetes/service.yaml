apiVersion: v1
kind: Service
metadata:
  name: headway
  labels: {app.kubernetes.io/name: headway}
spec:
  selector: {app.kubernetes.io/name: headway}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
