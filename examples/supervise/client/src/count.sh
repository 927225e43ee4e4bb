#!/bin/sh
sh "$1" | wc -l
