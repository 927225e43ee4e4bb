#!/bin/sh
cat "$(dirname "$0")/../orders.txt"
