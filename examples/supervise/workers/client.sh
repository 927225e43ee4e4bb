#!/bin/sh
cat >src/count.sh <<'END'
#!/bin/sh
page=1
while sh "$1" "$page" | grep .; do page=$((page + 1)); done | wc -l
END
echo "Done, against $WORKFLOW_INPUTS"
