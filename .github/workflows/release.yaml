# A tag such as v0.2.0 publishes both images and the chart to the owner's GitHub container registry.
name: release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]
permissions:
  contents: read
  packages: write
jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the package's version
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Build the images
        run: |
          source="org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          docker build --label "$source" --target slim --tag "$REGISTRY/ensemble-serving:$VERSION" .
          docker build --label "$source" --target runtime --tag "$REGISTRY/ensemble-serving-runtime:$VERSION" .
      - name: Publish the images, and then the chart that names them
        run: |
          docker push "$REGISTRY/ensemble-serving:$VERSION"
          docker push "$REGISTRY/ensemble-serving-runtime:$VERSION"
          sed -i "s|repository: ensemble-serving|repository: $REGISTRY/ensemble-serving|" charts/ensemble-operator/values.yaml
          helm package charts/ensemble-operator --version "$VERSION" --app-version "$VERSION"
          helm push "ensemble-operator-$VERSION.tgz" "oci://$REGISTRY/charts"
