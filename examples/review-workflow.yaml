# A GitHub Actions workflow that comments on a pull request with what it does to the cluster `prod`.
# Copy it to .github/workflows/ in the repository that `joiner init` wrote. docs/reviewing.md has the role's rights.
name: Review pools
on:
  pull_request:
    paths: ["clusters/prod/**"]
permissions:
  contents: read
  id-token: write
  pull-requests: write
jobs:
  diff:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {path: head, persist-credentials: false}
      - uses: actions/checkout@v4
        with: {path: base, persist-credentials: false, ref: "${{ github.event.pull_request.base.sha }}"}
      - uses: actions/setup-python@v5
        with: {python-version: "3.13"}
      - run: pip install --requirement base/requirements.txt # which must name Joiner by a URL, not by a local path
      - run: joiner validate head/clusters/prod
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: arn:aws:iam::111122223333:role/joiner-review
          aws-region: us-east-1
      - run: |
          aws eks update-kubeconfig --name prod
          joiner catalog > prices.csv
          joiner diff base/clusters/prod head/clusters/prod --catalog prices.csv -o markdown > diff.md
      - run: gh pr comment "$PULL_REQUEST" --body-file diff.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
