# Removes all nodes from 20:00 to 07:00 on weekdays, and from Friday evening to Monday morning.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  sleep:
    - from: "0 20 * * mon-fri"
      until: "0 7 * * mon-fri"
      timeZone: Europe/Berlin
      drainTimeout: 10m
