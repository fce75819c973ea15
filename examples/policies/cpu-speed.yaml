# The pool `default` buys the most CPU work for a dollar, and no processor that is slower than 0.9, with c7i as 1.
apiVersion: joiner.dev/v1
kind: Cluster
metadata: {name: example}
spec:
  pools:
    default:
      optimizeFor: performance
      minCpuSpeed: 0.9
