# An image waits three days, and then runs on one node for 15 minutes before the rest take it.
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
