# A canary: shop-v2 gets a fifth of the new connections to shop, however many pods each version has.
# A version with no ready pod gives its share to the other.
apiVersion: v1
kind: Service
metadata:
  name: shop
  annotations:
    portway.dev/split: shop-v1=80, shop-v2=20
spec:
  ports:
    - name: http
      port: 80
---
apiVersion: v1
kind: Service
metadata:
  name: shop-v1
spec:
  selector: {app: shop, version: v1}
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: v1
kind: Service
metadata:
  name: shop-v2
spec:
  selector: {app: shop, version: v2}
  ports:
    - name: http
      port: 80
      targetPort: http
