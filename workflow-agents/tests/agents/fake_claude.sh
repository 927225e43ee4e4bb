# Stands in for Claude Code. Its Nth start notes what it was given, and does what $OUT/script-N says.
n=1
while [ -e "$OUT/args-$n" ]; do n=$((n + 1)); done
echo "$@" > "$OUT/args-$n"
cat > "$OUT/said-$n"
pwd > "$OUT/cwd-$n"

session=s$n
for argument; do
    case $argument in
        --resume=*) earlier=${argument#*=} session=${argument#*=} ;;
        --fork-session) session=s$n ;;
    esac
done
if [ "$earlier" ] && [ ! -e "$OUT/session-$earlier" ]; then
    echo '{"type":"result","subtype":"error_during_execution","is_error":true,"errors":["No conversation"]}'
    exit 1
fi
: >> "$OUT/session-$session"
echo '{"type":"system","subtype":"init","model":"claude-haiku-4-5","session_id":"'$session'"}'

calls=0
# A model call of ten tokens that runs a command.
turn() {
    calls=$((calls + 1))
    echo '{"type":"assistant","message":{"id":"m'$calls'","model":"claude-haiku-4-5","usage":{"output_tokens":10},"content":[{"type":"tool_use","name":"Bash","input":{"command":"'"$1"'"}}]}}'
    eval "$1"
    echo '{"type":"user","message":{"content":[{"type":"tool_result","content":"ran"}]}}'
}
piece() {
    echo '{"type":"stream_event","event":{"type":"content_block_delta","delta":{"text":"'"$1"'"}}}'
}
answer() {
    echo '{"type":"result","subtype":"success","is_error":false,"result":"'"$1"'","session_id":"'$session'"}'
}
fail() {
    echo '{"type":"result","subtype":"success","is_error":true,"result":"no","api_error_status":'$1'}'
    exit 1
}
. "$OUT/script-$n"
