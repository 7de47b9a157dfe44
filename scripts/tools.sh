#!/usr/bin/env bash
# Installs what the tests of the chart, the dashboards and the status page run against, where it is missing:
# Helm, kube-apiserver and etcd (conda-forge), Prometheus and Chromium (Debian), and the operators' CRDs (Go modules).
# All but Chromium go into .services/tools. Programs that are already on the PATH are used as they are.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
tools=$root/.services/tools
source "$root/scripts/common.sh"
mkdir -p "$tools"
cd "$tools"
PATH=$tools/conda/bin:$tools/usr/bin:$PATH

missing=()
for pair in helm:kubernetes-helm kube-apiserver:kubernetes-server etcd:etcd docker-compose:docker-compose go:go-nocgo; do
  command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
if [ ${#missing[@]} -gt 0 ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || fail "install micromamba, or ${missing[*]}"
  "$conda" "$([ -d conda/conda-meta ] && echo install || echo create)" -y -q -p "$tools/conda" -c conda-forge "${missing[@]}"
fi

if ! { command -v prometheus && command -v promtool; } >/dev/null; then
  # Unpacked rather than installed, which would start a server. Newer releases have promtool in a package of its own.
  apt_get prometheus download prometheus
  ! apt-cache show promtool >/dev/null 2>&1 || apt_get promtool download promtool
  for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
fi

require chromium chromium

copy_crds() { # a Go module, and its files
  local folder
  folder=$(GOMODCACHE=$tools/go go mod download -modcacherw -json "$1" | sed -n 's/.*"Dir": "\(.*\)".*/\1/p')
  for file in "${@:2}"; do cp "$folder/$file" crds.partial; done
}
if [ ! -d crds ]; then
  rm -rf crds.partial
  mkdir crds.partial
  copy_crds github.com/ray-project/kuberay/ray-operator@v1.7.0 config/crd/bases/ray.io_rayservices.yaml
  copy_crds github.com/prometheus-operator/prometheus-operator@v0.85.0 \
    example/prometheus-operator-crd/monitoring.coreos.com_{podmonitors,prometheusrules}.yaml
  rm -rf go
  mv crds.partial crds
fi
