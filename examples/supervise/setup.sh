#!/bin/sh
# An API change in one repository and its client in another:
#
#   sh examples/supervise/setup.sh /tmp/shop
#   workflow supervise /tmp/shop/tasks.toml --id orders
set -eu
workspace=${1:?name a directory that does not exist yet}
mkdir "$workspace"
cp -R "$(dirname "$0")/." "$workspace"
rm "$workspace/setup.sh"
for repository in "$workspace/backend" "$workspace/client"; do
    git -C "$repository" init --quiet --initial-branch=main
    git -C "$repository" add --all
    git -C "$repository" -c user.name=example -c user.email=example@localhost \
        -c commit.gpgsign=false commit --quiet --message "List orders"
done
