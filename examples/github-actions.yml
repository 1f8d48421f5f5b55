# Copy to .github/workflows/performance.yml. perf/sweep.toml is your own sweep file.
name: Performance
on: pull_request

permissions:
  contents: read

jobs:
  gate:
    # Both commits are measured in this one job, because two hosted runners are rarely the same machine.
    runs-on: ubuntu-latest
    env:
      BASE: ${{ github.event.pull_request.base.sha }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Each requirements.txt has the line: tokendyno[torch] @ git+URL@COMMIT
      - name: Install each commit's own requirements
        run: |
          git worktree add ../base "$BASE"
          for tree in ../base .; do
            python -m venv "$tree/.venv"
            (cd "$tree" && .venv/bin/pip install -r requirements.txt)
          done
      - name: Compare them in interleaved pairs
        run: >
          .venv/bin/tokendyno ab --max-pairs 20 --junit gate.xml
          --baseline "cd ../base && .venv/bin/tokendyno run perf/sweep.toml --trials 1 --profile"
          --candidate ".venv/bin/tokendyno run perf/sweep.toml --trials 1 --profile"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: performance-gate
          path: gate.xml
