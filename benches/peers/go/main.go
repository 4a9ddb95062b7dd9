// The same work as benches/peers/rust, on Go, for scripts/compare. It uses every allowed CPU.
//
//	peers-go yield | ping-pong | spawn | mutex | fan-in | select | tail PORT | serve PORT | calls PORT | sieve LIMIT FILTERS CAPACITY
package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"runtime"
	"sort"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

const (
	yields     = 2_000_000
	roundTrips = 1_000_000
	batches    = 300
	batch      = 1000
	crowd      = 8
	choices    = 4
	each       = 250_000
	capacity   = 64
	idle       = 3000
	callers    = 64
)

// timeEach runs work once to warm up, and prints the nanoseconds per operation of a second run.
func timeEach(operations int, work func()) {
	work()
	started := time.Now()
	work()
	fmt.Printf("{\"value\": %f}\n", float64(time.Since(started))/float64(operations))
}

func yield() {
	var group sync.WaitGroup
	for i := 0; i < 2; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for n := 0; n < yields; n++ {
				runtime.Gosched()
			}
		}()
	}
	group.Wait()
}

func pingPong() {
	ping, pong := make(chan uint64, 1), make(chan uint64, 1)
	go func() {
		for n := range ping {
			pong <- n
		}
	}()
	for n := uint64(0); n < roundTrips; n++ {
		ping <- n
		if <-pong != n {
			panic("wrong echo")
		}
	}
	close(ping)
}

func spawnAndJoin() {
	results := make([]int, batch)
	for i := 0; i < batches; i++ {
		var group sync.WaitGroup
		group.Add(batch)
		for n := 0; n < batch; n++ {
			go func(n int) {
				results[n] = n
				group.Done()
			}(n)
		}
		group.Wait()
	}
}

func mutex() {
	var group sync.WaitGroup
	var lock sync.Mutex
	count := 0
	for i := 0; i < crowd; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for n := 0; n < each; n++ {
				lock.Lock()
				count++
				lock.Unlock()
			}
		}()
	}
	group.Wait()
	if count != crowd*each {
		panic("wrong count")
	}
}

func feed(queue chan uint64) chan uint64 {
	go func() {
		for n := uint64(0); n < each; n++ {
			queue <- n
		}
	}()
	return queue
}

func checkSum(sum, senders uint64) {
	if sum != senders*each*(each-1)/2 {
		panic("wrong sum")
	}
}

func fanIn() {
	queue, sum := make(chan uint64, capacity), uint64(0)
	for i := 0; i < crowd; i++ {
		feed(queue)
	}
	for i := 0; i < crowd*each; i++ {
		sum += <-queue
	}
	checkSum(sum, crowd)
}

func selectOfFour() {
	fed := func() chan uint64 { return feed(make(chan uint64, capacity)) }
	a, b, c, d, sum := fed(), fed(), fed(), fed(), uint64(0)
	for i := 0; i < choices*each; i++ {
		select {
		case n := <-a:
			sum += n
		case n := <-b:
			sum += n
		case n := <-c:
			sum += n
		case n := <-d:
			sum += n
		}
	}
	checkSum(sum, choices)
}

// filter sends on count the primes found before it, with its own and all later ones.
func filter(input <-chan uint64, filtersLeft, found int, count chan<- int) {
	if filtersLeft == 0 {
		for range input {
			found++
		}
		count <- found
		return
	}
	prime, ok := <-input
	if !ok {
		count <- found
		return
	}
	output := make(chan uint64, cap(input))
	go filter(output, filtersLeft-1, found+1, count)
	for number := range input {
		if number%prime != 0 {
			output <- number
		}
	}
	close(output)
}

func sieve(limit, filters, capacity int) {
	started := time.Now()
	numbers, count := make(chan uint64, capacity), make(chan int)
	go filter(numbers, filters, 0, count)
	for number := uint64(2); number <= uint64(limit); number++ {
		numbers <- number
	}
	close(numbers)
	primes := <-count
	fmt.Printf("{\"seconds\": %f, \"primes\": %d}\n", time.Since(started).Seconds(), primes)
}

// tail is the server of benches/peers/rust/src/tail.rs. It prints the p99 in microseconds.
func tail(port string) {
	listener, err := net.Listen("tcp", "127.0.0.1:"+port)
	if err != nil {
		panic(err)
	}
	accept := func() net.Conn {
		connection, err := listener.Accept()
		if err != nil {
			panic(err)
		}
		return connection
	}
	for i := 0; i < idle; i++ {
		go accept().Read(make([]byte, 1))
	}
	stream, results := bufio.NewReader(accept()), make(chan int, 1<<17)
	var latencies []int
	for request := make([]byte, 16); ; latencies = append(latencies, 0) {
		if _, err := io.ReadFull(stream, request); err != nil {
			break
		}
		sent, cost := binary.LittleEndian.Uint64(request), binary.LittleEndian.Uint64(request[8:])
		go func() {
			for began := time.Now(); time.Since(began) < time.Duration(cost); {
			}
			results <- int(time.Now().UnixNano() - int64(sent))
		}()
	}
	for i := range latencies {
		latencies[i] = <-results
	}
	sort.Ints(latencies)
	fmt.Printf("{\"value\": %f}\n", float64(latencies[len(latencies)*99/100])/1000)
}

type Adder struct{}

func (Adder) Add(terms [2]uint64, sum *uint64) error {
	*sum = terms[0] + terms[1]
	return nil
}

// serve answers net/rpc's calls until it is killed.
func serve(port string) {
	listener, err := net.Listen("tcp", "127.0.0.1:"+port)
	if err != nil || rpc.Register(Adder{}) != nil {
		panic("cannot serve")
	}
	rpc.Accept(listener)
}

// calls prints the nanoseconds for each call in the second of two seconds.
func calls(port string) {
	client, err := rpc.Dial("tcp", "127.0.0.1:"+port)
	for tries := 0; err != nil; tries++ {
		if tries == 1000 {
			panic(err)
		}
		time.Sleep(10 * time.Millisecond)
		client, err = rpc.Dial("tcp", "127.0.0.1:"+port)
	}
	round := func() float64 {
		var group sync.WaitGroup
		var total atomic.Uint64
		started := time.Now()
		for i := 0; i < callers; i++ {
			group.Add(1)
			go func() {
				defer group.Done()
				var n, sum uint64
				for ; time.Since(started) < time.Second; n++ {
					if client.Call("Adder.Add", [2]uint64{n, 1}, &sum) != nil || sum != n+1 {
						panic("wrong sum")
					}
				}
				total.Add(n)
			}()
		}
		group.Wait()
		return float64(time.Since(started)) / float64(total.Load())
	}
	round()
	fmt.Printf("{\"value\": %f}\n", round())
}

func usage() {
	fmt.Fprintln(os.Stderr, "usage: peers-go yield | ping-pong | spawn | mutex | fan-in | select | tail PORT | serve PORT | calls PORT | sieve LIMIT FILTERS CAPACITY")
	os.Exit(2)
}

func number(text string) int {
	value, err := strconv.Atoi(text)
	if err != nil {
		usage()
	}
	return value
}

func main() {
	switch arguments := os.Args[1:]; {
	case len(arguments) == 1 && arguments[0] == "yield":
		timeEach(2*yields, yield)
	case len(arguments) == 1 && arguments[0] == "ping-pong":
		timeEach(roundTrips, pingPong)
	case len(arguments) == 1 && arguments[0] == "spawn":
		timeEach(batches*batch, spawnAndJoin)
	case len(arguments) == 1 && arguments[0] == "mutex":
		timeEach(crowd*each, mutex)
	case len(arguments) == 1 && arguments[0] == "fan-in":
		timeEach(crowd*each, fanIn)
	case len(arguments) == 1 && arguments[0] == "select":
		timeEach(choices*each, selectOfFour)
	case len(arguments) == 2 && arguments[0] == "tail":
		tail(arguments[1])
	case len(arguments) == 2 && arguments[0] == "serve":
		serve(arguments[1])
	case len(arguments) == 2 && arguments[0] == "calls":
		calls(arguments[1])
	case len(arguments) == 4 && arguments[0] == "sieve":
		sieve(number(arguments[1]), number(arguments[2]), number(arguments[3]))
	default:
		usage()
	}
}
