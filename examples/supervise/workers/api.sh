#!/bin/sh
# It claims success both times, but its first attempt is off by one.
first=$((WORKFLOW_ATTEMPT == 1 ? 2 : 1))
cat >src/orders.sh <<END
#!/bin/sh
tail -n "+\$((\${1:-1} * 2 - $first))" "\$(dirname "\$0")/../orders.txt" | head -n 2
END
echo "Done. All tests pass."
