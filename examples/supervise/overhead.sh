#!/bin/bash
# Times one task in a repository of 5,000 files, against the same work done with git alone:
#
#   bash examples/supervise/overhead.sh target/release/workflow
set -eu
workflow=$(realpath "${1:?name the workflow program}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_STATE_HOME=$scratch/state
git init --quiet "$scratch/repo"
cd "$scratch/repo"
for folder in {1..50}; do
    mkdir -p "src/$folder"
    for file in {1..100}; do echo "$folder $file" >"src/$folder/$file"; done
done
git add --all
git -c user.name=example -c user.email=example@localhost commit --quiet --message "Add files"
cat >../tasks.toml <<'END'
[[task]]
id = "one"
repo = "repo"
goal = "Change a file"
worker = { command = ["sh", "-c", "echo new > src/1/1"] }
writable = ["src/**"]
verify = ["true"]
END
cd ..

# One checkout for the worker, and one for its verification.
checkouts() {
    for _ in worker verification; do
        git -C repo worktree add --quiet --detach "$scratch/tree"
        git -C repo worktree remove --force "$scratch/tree"
    done
}
supervised() { "$workflow" supervise tasks.toml >/dev/null 2>&1; }

for _ in {1..7}; do
    for name in checkouts supervised; do
        TIMEFORMAT="$name: %R s, of which %U s user and %S s system"
        time "$name"
    done
done
