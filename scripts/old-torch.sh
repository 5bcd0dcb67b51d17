# Tests on the oldest PyTorch that Roundel supports, in a second environment. `dev` sources it.

OLD_TORCH=build/old-torch

need_old_torch() {
  [[ -x $OLD_TORCH/bin/pip ]] || .venv/bin/python -m venv $OLD_TORCH
  .venv/bin/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))' ||
    die "PyTorch 2.1 needs Python 3.10 or 3.11; remove .venv, and name one in PYTHON"
  install_group $OLD_TORCH old-torch
}

# Copies Roundel's files out of .venv, so that nothing is built against the other PyTorch.
share_roundel() {
  local from to script
  from=$(echo .venv/lib/python3*/site-packages)
  to=$(echo $OLD_TORCH/lib/python3*/site-packages)
  rm -rf "$to"/*roundel* "$to"/*horovod*
  find "$from" -maxdepth 1 \( -name '*roundel*' -o -name '*horovod*' \) -exec cp -r {} "$to" \;
  for script in horovodrun roundel roundel-bench; do
    sed "1s|.*|#!$PWD/$OLD_TORCH/bin/python|" .venv/bin/$script >$OLD_TORCH/bin/$script
    chmod +x $OLD_TORCH/bin/$script
  done
}

# Without arguments, it runs every test file that mentions PyTorch.
test_on_old_torch() {
  need_old_torch
  share_roundel
  local arguments=("$@")
  (($#)) || mapfile -t arguments < <(grep -rl --include='test_*.py' --exclude-dir=gpu torch tests/python)
  PATH=$PWD/$OLD_TORCH/bin:$PATH pytest "${arguments[@]}"
}
