# A new image is used once it is three days old. It then runs on one canary node for 15 minutes
# before the other nodes are replaced. The cluster also leaves us-east-1c, and follows zonal shifts.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  rollout:
    minImageAge: 72h
    canary: 15m
    makeRoomForDaemonSets: true
  zones:
    leave: [us-east-1c]
    followZonalShift: true
