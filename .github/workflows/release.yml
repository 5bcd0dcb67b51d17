# Builds and tests the wheels. For a tag such as v0.1.0, it also attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # The wheel's static libraries come from this release's source packages.
      image: debian:12
      # The tests make namespaces.
      options: --privileged
    steps:
      - name: Install what the actions and ./dev need
        run: |
          apt-get update
          apt-get install -y --no-install-recommends bzip2 ca-certificates git python3
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ./dev wheel
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: |
          if [ ! -f "dist/roundel-${GITHUB_REF_NAME#v}.tar.gz" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but the build made $(ls dist/roundel-*.tar.gz)"
            exit 1
          fi
      - run: ./dev test-wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - name: Make a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
